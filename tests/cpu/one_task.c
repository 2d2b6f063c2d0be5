/* Reads a kernel's arguments and the arrays that they point to, runs task 0, and prints the last. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void kernel(int64_t *arguments, int64_t task, int64_t member);

int main(void)
{
    int64_t count, arguments[128], header[2], size = 0;
    char *array = 0;
    if (!fread(&count, 8, 1, stdin) || !fread(arguments, 8, count, stdin)) return 1;
    while (fread(header, 8, 2, stdin)) {
        array = malloc(size = header[1]);
        if (fread(array, 1, size, stdin) != (size_t)size) return 1;
        arguments[header[0]] = (int64_t)array;
    }
    kernel(arguments, 0, 0);
    return !fwrite(array, size, 1, stdout);
}
