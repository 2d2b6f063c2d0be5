/* Calls model_run as the macro CALL says, and checks the library's other promises on the way.
 * The arguments are the file and the sizes. Standard input has each array's length and bytes, with
 * the outputs last, and they all go to standard output. The exit status is the first error. */
#include <assert.h>
#include <stdio.h>

#include "model.h"

enum { MOST = 16, CONTEXTS = 3 };
static int64_t sizes[MOST], lengths[MOST];
static int count, is_running;

typedef struct {
    model_context *context;
    void *arrays[MOST];
    int status;
} Job;

void *__real_malloc(size_t), *__real_calloc(size_t, size_t);

void *__wrap_malloc(size_t size)
{
    assert(!is_running);
    return __real_malloc(size);
}

void *__wrap_calloc(size_t number, size_t size)
{
    assert(!is_running);
    return __real_calloc(number, size);
}

static void *work(void *given)
{
    Job *job = (Job *)given;
    void **arrays = job->arrays;
    for (int turn = 0; turn < 3; turn++) job->status = model_run(job->context, CALL);
    return NULL;
}

int main(int argc, char **argv)
{
    static Job jobs[CONTEXTS];
    pthread_t threads[CONTEXTS];
    model_weights *weights;
    const int status = model_open(argv[1], &weights);
    if (status) return status;
    for (int i = 2; i < argc; i++) sizes[i - 2] = atol(argv[i]);
    for (; fread(lengths + count, 8, 1, stdin); count++) {
        for (int j = 0; j < CONTEXTS; j++) jobs[j].arrays[count] = malloc(lengths[count]);
        assert(fread(jobs[0].arrays[count], lengths[count], 1, stdin));
        for (int j = 1; j < CONTEXTS; j++)
            memcpy(jobs[j].arrays[count], jobs[0].arrays[count], lengths[count]);
    }
    assert(model_create_context(weights, 0, &jobs[0].context) == MODEL_BAD_ARGUMENT);
    for (int j = 0; j < CONTEXTS; j++)
        assert(!model_create_context(weights, j ? MODEL_MAX_THREADS : 1, &jobs[j].context));
    is_running = 1;
    work(jobs);
    is_running = 0;
    for (int j = 1; j < CONTEXTS; j++) assert(!pthread_create(threads + j, NULL, work, jobs + j));
    for (int j = 1; j < CONTEXTS; j++) pthread_join(threads[j], NULL);
    for (int j = 0; j < CONTEXTS; j++) {
        assert(jobs[j].status == jobs[0].status);
        for (int i = 0; i < count && !jobs[0].status; i++)
            assert(!memcmp(jobs[j].arrays[i], jobs[0].arrays[i], lengths[i]));
        model_free_context(jobs[j].context);
    }
    model_close(weights);
    for (int i = 0; i < count; i++) fwrite(jobs[0].arrays[i], lengths[i], 1, stdout);
    return jobs[0].status;
}
