// One batching pod, simulated from event to event. pod.py says what each field means.
//
// Requests wait in one queue, stall the batch while their prompt is read, and then share rounds
// whose time grows with the batch. Nothing is reset between blocks, so each inherits the backlog
// that the last one left. Blocks follow the rules of the runtime's safety/blocks.py.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BATCH = 64, BUCKETS = 320, DEPTH = 4, WINDOW_TOKENS = 8, WINDOWS_IN_A_SAMPLE = 8 };
enum { LEVELS = 48, SAMPLES_IN_A_BLOCK = 3 };
enum { SECONDS, TOKENS, REQUEST_SECONDS, REQUESTS, COLUMNS };
static const double WASHOUT = 0.2, RESERVE = 2.6, FIRST_BUCKET = 1e-3, BUCKET_GROWTH = 1.04;
static const double SPEED_HOLDS_SECONDS = 10;

typedef struct { double gap, prompt, output, acceptance; } Arrival;

typedef struct {
    double fixed, each, speculative_fixed, speculative_each, speculates_up_to;
    double prefill, batch_cap, speed_noise, exposure, block_seconds, block_decode_times;
    double least_concurrency;
} Model;

typedef struct { double sums[COLUMNS], tpot[BUCKETS], ttft[BUCKETS]; } Block;

typedef struct { double count, total, squares; } Moments;
typedef struct { Moments goodput, ttft; } Pace;
typedef struct { double seconds, tokens, request_seconds, first_tokens, log_ttft; } Sample;

typedef struct {
    Model model;
    const Arrival *tape;
    int64_t length, next;  // `next` heads the queue, which is all that has arrived from there on.
    uint64_t random;
    double now, next_arrives, slowness, slowness_until;
    int batch;
    double left[MOST_BATCH], yield[MOST_BATCH], acceptance[MOST_BATCH], began[MOST_BATCH];
    double tokens, request_seconds, speculated, windows, mean_decode, rate, concurrency;
    Pace *paces;  // [with waiting, level], while the pod is timed.
    Sample samples[2 * LEVELS];
    int64_t waiting;
    double last_wait;  // From the head of the queue's arrival to that of the next yet to come.
} Pod;

static double uniform(Pod *pod) {
    pod->random ^= pod->random << 13, pod->random ^= pod->random >> 7;
    pod->random ^= pod->random << 17;
    return (double)(int64_t)(pod->random >> 11) * 0x1p-53;
}

static double wobble(Pod *pod, double deviation) {
    return exp(deviation * 2 * (uniform(pod) + uniform(pod) + uniform(pod) - 1.5));
}

static int speculates(const Pod *pod, int permitted, int batch) {
    return permitted && batch <= pod->model.speculates_up_to;
}

static double round_seconds(const Pod *pod, int speculating, int batch) {
    const Model *m = &pod->model;
    double fixed = speculating ? m->speculative_fixed : m->fixed;
    return pod->slowness * (fixed + batch * (speculating ? m->speculative_each : m->each));
}

static int round_tokens(Pod *pod, int speculating, double acceptance) {
    int tokens = 1;
    if (speculating)
        for (double draw = uniform(pod), odds = acceptance, i = 0; i < DEPTH; i++)
            tokens += draw < odds, odds *= acceptance;
    return tokens;
}

static void count(double *histogram, double seconds, double weight) {
    int bucket = logf(seconds / FIRST_BUCKET) / log(BUCKET_GROWTH) + 0.5;
    histogram[bucket < 0 ? 0 : bucket < BUCKETS ? bucket : BUCKETS - 1] += weight;
}

// Plays one window in WINDOWS_IN_A_SAMPLE round by round, which is where a tail comes from.
static void time_windows(Pod *pod, Block *block, int speculating, double windows, double stall) {
    double round = round_seconds(pod, speculating, pod->batch);
    for (int samples = windows / WINDOWS_IN_A_SAMPLE + uniform(pod); samples > 0; samples--) {
        double acceptance = pod->acceptance[(int)(uniform(pod) * pod->batch)], seconds = stall;
        int tokens = 0;
        for (; tokens < WINDOW_TOKENS; seconds += round)
            tokens += round_tokens(pod, speculating, acceptance);
        count(block->tpot, seconds / tokens, WINDOWS_IN_A_SAMPLE);
    }
}

static void add(Moments *moments, double sample) {
    moments->count++, moments->total += sample, moments->squares += sample * sample;
}

static int level_of(double open) { return fmin(round(3 * log2(fmax(open, 1))), LEVELS - 1); }

static void sample_pace(Pod *pod, int with_waiting, double seconds, double tokens, double ttft) {
    double open = pod->batch + with_waiting * pod->waiting;
    int place = with_waiting * LEVELS + level_of(open);
    Sample *sample = &pod->samples[place];
    sample->seconds += seconds, sample->tokens += tokens, sample->request_seconds += open * seconds;
    Sample *joined = with_waiting ? sample : &pod->samples[level_of(open + 1)];
    if (ttft) joined->first_tokens++, joined->log_ttft += log(ttft);
    if (sample->seconds * SAMPLES_IN_A_BLOCK < pod->model.block_seconds || !sample->tokens) return;
    add(&pod->paces[place].goodput, log(sample->tokens / sample->request_seconds));
    if (sample->first_tokens) add(&pod->paces[place].ttft, sample->log_ttft / sample->first_tokens);
    *sample = (Sample){0};
}

// By the rules of the runtime's safety/pace.py.
static void time_pace(Pod *pod, double seconds, double tokens, double ttft) {
    while (pod->next_arrives + pod->last_wait <= pod->now)
        pod->last_wait += pod->tape[(pod->next + ++pod->waiting) % pod->length].gap;
    for (int with_waiting = 0; with_waiting < 2 && pod->batch + pod->waiting; with_waiting++)
        sample_pace(pod, with_waiting, seconds, tokens, ttft);
}

static void pass(Pod *pod, Block *block, int permitted, double seconds, double tokens) {
    pod->now += seconds, pod->tokens += tokens, pod->request_seconds += pod->batch * seconds;
    pod->speculated += permitted * tokens;
    if (!block) return;
    block->sums[SECONDS] += seconds, block->sums[TOKENS] += tokens;
    block->sums[REQUEST_SECONDS] += pod->batch * seconds;
}

static void admit(Pod *pod, Block *block, int permitted) {
    const Arrival *arrival = &pod->tape[pod->next];
    double stall = arrival->prompt * pod->model.prefill * pod->slowness, a = arrival->acceptance;
    double ttft = pod->now + stall - pod->next_arrives + round_seconds(pod, 0, pod->batch);
    if (pod->paces && permitted) time_pace(pod, stall, 0, ttft);
    pass(pod, block, permitted, stall, 0);
    if (block) {
        count(block->ttft, ttft, 1);
        time_windows(pod, block, speculates(pod, permitted, pod->batch), pod->batch, stall);
        pod->windows -= pod->batch;
    }
    int i = pod->batch++;
    pod->left[i] = arrival->output, pod->acceptance[i] = a, pod->began[i] = pod->now;
    pod->yield[i] = 1 + a * (1 + a * (1 + a * (1 + a)));
    pod->next = pod->next + 1 == pod->length ? 0 : pod->next + 1;
    pod->next_arrives += pod->tape[pod->next].gap;
    pod->last_wait = pod->waiting > 1 ? pod->last_wait - pod->tape[pod->next].gap : 0;
    pod->waiting -= pod->waiting > 0;
}

// Until `until` or the first request's end, each advances by its expected tokens in a round.
static void decode(Pod *pod, Block *block, int permitted, double until) {
    int speculating = speculates(pod, permitted, pod->batch), first = -1;
    double round = round_seconds(pod, speculating, pod->batch), tokens = 0;
    double rounds = (until - pod->now) / round;
    for (int i = 0; i < pod->batch; i++) {
        double needed = speculating ? pod->left[i] / pod->yield[i] : pod->left[i];
        first = needed < rounds ? i : first, rounds = needed < rounds ? needed : rounds;
    }
    for (int i = 0; i < pod->batch; i++) {
        double made = speculating ? rounds * pod->yield[i] : rounds;
        pod->left[i] -= made, tokens += made;
    }
    if (pod->paces && permitted) time_pace(pod, rounds * round, tokens, 0);
    pass(pod, block, permitted, rounds * round, tokens);
    if (block && pod->batch && (pod->windows += tokens / WINDOW_TOKENS) > 0)
        time_windows(pod, block, speculating, pod->windows, 0), pod->windows = 0;
    if (first < 0) {
        pod->now = until;
        return;
    }
    if (block) block->sums[REQUESTS]++;
    pod->mean_decode += (pod->now - pod->began[first] - pod->mean_decode) / 50;
    int last = --pod->batch;
    pod->left[first] = pod->left[last], pod->yield[first] = pod->yield[last];
    pod->acceptance[first] = pod->acceptance[last], pod->began[first] = pod->began[last];
}

// Runs until the time `until`, or until the pod's output reaches `most_tokens`.
static void serve(Pod *pod, Block *block, int permitted, double until, double most_tokens) {
    while (pod->now < until && pod->tokens < most_tokens) {
        if (pod->now >= pod->slowness_until) {
            pod->slowness = wobble(pod, pod->model.speed_noise);
            pod->slowness_until = pod->now + SPEED_HOLDS_SECONDS;
        }
        int has_room = pod->batch < pod->model.batch_cap;
        double next = has_room && pod->next_arrives < until ? pod->next_arrives : until;
        if (next <= pod->now)
            admit(pod, block, permitted);
        else
            decode(pod, block, permitted, next);
    }
}

static double block_seconds(const Pod *pod) {
    return fmax(pod->model.block_seconds, pod->model.block_decode_times * pod->mean_decode);
}

// `arms` has the speculative block first. False if either block measured nothing.
static int run_pair(Pod *pod, Block *arms, double funds) {
    double seconds = block_seconds(pod);
    memset(arms, 0, 2 * sizeof *arms);
    for (int turn = 0, arm = uniform(pod) < 0.5; turn < 2; turn++, arm = !arm) {
        double start = pod->now, most_tokens = pod->tokens + funds;
        serve(pod, NULL, !arm, start + WASHOUT * seconds, most_tokens);
        serve(pod, &arms[arm], !arm, start + seconds, most_tokens);
        if (!arms[arm].sums[TOKENS]) return 0;
    }
    return 1;
}

size_t pod_size(void) { return sizeof(Pod); }

// An empty pod, which meets the tape at `next` and serves for `seconds` before anything counts.
void start(Pod *pod, const Model *model, const Arrival *tape, int64_t length, int64_t next,
           uint64_t seed, int permitted, double seconds) {
    *pod = (Pod){*model, tape, length, next, seed | 1, .mean_decode = 2};
    serve(pod, NULL, permitted, seconds, INFINITY);
    pod->now -= seconds, pod->next_arrives -= seconds, pod->slowness_until -= seconds;
    for (int i = 0; i < pod->batch; i++) pod->began[i] -= seconds;
    pod->tokens = pod->request_seconds = pod->speculated = 0;
}

void time_into(Pod *pod, Pace *paces) { pod->paces = paces; }

// The ground truth: one arm all of the time.
double goodput(Pod *pod, int permitted, double seconds) {
    serve(pod, NULL, permitted, seconds, INFINITY);
    return pod->tokens / pod->request_seconds;
}

// Pairs within the token budget, with K=0 between them. Returns the time.
double canary(Pod *pod, Block *blocks, int64_t pairs) {
    while (pairs) {
        double unspent = pod->model.exposure * pod->tokens - pod->speculated;
        double then = pod->now, tokens = pod->tokens, seconds = block_seconds(pod);
        double request_seconds = pod->request_seconds;
        int loaded = pod->concurrency >= pod->model.least_concurrency;
        if (loaded && pod->rate && unspent >= RESERVE * pod->rate * seconds) {
            if (run_pair(pod, blocks, unspent)) blocks += 2, pairs--;
        } else {
            serve(pod, NULL, 0, pod->now + 2, INFINITY);
        }
        // These follow roughly the last two blocks, or all that there has been.
        double weight = fmax(-expm1((then - pod->now) / (2 * seconds)), 1 - then / pod->now);
        double took = pod->now - then, load = (pod->request_seconds - request_seconds) / took;
        pod->rate += weight * ((pod->tokens - tokens) / took - pod->rate);
        pod->concurrency += weight * (load - pod->concurrency);
    }
    return pod->now;
}

// A stock engine's pod: one arm of every pair, with no gap between blocks.
void one_arm(Pod *pod, Block *blocks, int64_t pairs, int permitted) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        Block *block = memset(&blocks[2 * pair + !permitted], 0, sizeof *blocks);
        serve(pod, block, permitted, (pair + 1) * pod->model.block_seconds, INFINITY);
    }
}

int holdback(Pod *pod, Block *arms) { return run_pair(pod, arms, INFINITY); }

// Certification's replay: blocks of `rounds` rounds with the batch full, timed round by round.
void saturate(Pod *pod, Block *blocks, int64_t pairs, int64_t rounds) {
    int batch = pod->model.batch_cap;
    memset(blocks, 0, 2 * pairs * sizeof *blocks);
    for (int64_t block = 0; block < 2 * pairs; block++) {
        int speculating = speculates(pod, block % 2 == 0, batch);
        double *sums = blocks[block].sums;
        for (int round = 0; round < rounds; round++) {
            pod->slowness = wobble(pod, pod->model.speed_noise);
            sums[SECONDS] += round_seconds(pod, speculating, batch);
            for (int i = 0; i < batch; i++) {
                double acceptance = pod->tape[(pod->next + block / 2 + i) % pod->length].acceptance;
                sums[TOKENS] += round_tokens(pod, speculating, acceptance);
            }
        }
        sums[REQUEST_SECONDS] = batch * sums[SECONDS];
    }
}
