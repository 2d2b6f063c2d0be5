/* Takes sizes as arguments and arrays on standard input, and prints the last array afterwards.
 * Every buffer ends at a guard page. The exit status is 3 if the product refused its arguments. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "product.h"

static int64_t last_size;

static void *guarded(size_t size)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *memory = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + room, page, PROT_NONE)) exit(1);
    return memset(memory + room - size, 0xFF, size);
}

static void *next_array(void)
{
    if (fread(&last_size, sizeof last_size, 1, stdin) != 1) exit(1);
    void *array = guarded((size_t)last_size);
    if (fread(array, 1, (size_t)last_size, stdin) != (size_t)last_size) exit(1);
    return array;
}

int main(int count, char **arguments)
{
    const int parts = atoi(arguments[count - 1]);
    int64_t size[5];
    for (int i = 0; i < 5; i++) size[i] = atol(arguments[i + 1]);
#ifdef GEMM
    const void *a = next_array(), *b = next_array();
    void *result = next_array();
    for (int part = 0; part < parts; part++) {
        void *scratch = guarded(PRODUCT_SCRATCH_BYTES);
        if (product(size[0], size[1], size[2], 2, a, size[3], b, size[4], -1, result, size[1],
                    scratch, part, parts)) return 3;
    }
#else
    const int64_t rows = size[0], outs = size[1], ins = size[2];
    const void *x = next_array(), *row_starts = next_array(), *block_cols = next_array();
    const void *values = next_array(), *scales = next_array(), *bias = next_array();
    void *result = next_array();
    if (!scales || product_check(outs, ins, size[3], row_starts, block_cols)) return 3;
    for (int part = 0; part < parts; part++) {
        if (product(rows, outs, ins, x, ins, row_starts, block_cols, values,
#ifdef SCALES
                    scales,
#endif
                    bias, result, outs, guarded(product_scratch_bytes(ins)), part, parts)) return 3;
    }
#endif
    return fwrite(result, 1, (size_t)last_size, stdout) != (size_t)last_size;
}
