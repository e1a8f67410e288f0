/* Embeds a sentence with MiniLM, in a program that has neither Python nor any library but C's.
 *
 *     stepwell compile sentence-transformers/all-MiniLM-L6-v2 --c out --name minilm
 *     cc -I out examples/embed.c out/minilm.o -lm -lpthread -o embed
 *     ./embed out/minilm.weights 2 101 7592 2088 102
 *
 * The numbers are the threads, and then the tokens of "hello world".
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { MOST_TOKENS = 512 };

/* The mean over the tokens, at length 1. */
static void print_embedding(float *states, int64_t tokens, int64_t width) {
    double squares = 0;
    for (int64_t feature = 0; feature < width; feature++) {
        for (int64_t token = 1; token < tokens; token++)
            states[feature] += states[token * width + feature];
        squares += states[feature] * states[feature];
    }
    for (int64_t feature = 0; feature < width; feature++)
        printf("%.9g\n", states[feature] / sqrt(squares));
}

int main(int argc, char **argv) {
    static int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], segments[MOST_TOKENS];
    int tokens = argc - 3;
    if (tokens < 1 || tokens > MOST_TOKENS) {
        fprintf(stderr, "usage: %s WEIGHTS THREADS TOKEN... (up to %d)\n", argv[0], MOST_TOKENS);
        return 2;
    }
    for (int n = 0; n < tokens; n++) {
        ids[n] = atoll(argv[3 + n]);
        mask[n] = 1;
    }

    minilm_session session;
    minilm_outputs out;
    minilm_inputs in = {
        .n_batch = 1,
        .n_seq = tokens,
        .in_input_ids = ids,
        .in_attention_mask = mask,
        .in_token_type_ids = segments,
    };
    int failed = minilm_open(&session, argv[1], atoi(argv[2])) || minilm_run(&session, &in, &out);
    if (failed) {
        fprintf(stderr, "%s\n", session.error);
    } else {
        print_embedding(out.out_last_hidden_state.data, tokens, out.out_last_hidden_state.shape[2]);
        minilm_free(&out);
    }
    minilm_close(&session);
    return failed;
}
