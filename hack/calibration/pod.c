// One batching pod, simulated from event to event. pod.py says what each field means.
//
// Requests wait in one queue, stall the batch while their prompt is read, and then share rounds
// whose time grows with the batch. Nothing is reset between blocks, so each inherits the backlog
// that the last one left. Blocks and demand follow the rules of the governor's blocks.py and
// demand.py, and test_governor.py checks that they do.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BATCH = 64, BUCKETS = 320, DEPTH = 4, WINDOW_TOKENS = 8 };
enum { LEVELS = 48, SAMPLES_IN_A_BLOCK = 3, MOST_VISITS = 4096 };
enum { SECONDS, TOKENS, REQUEST_SECONDS, REQUESTS, ERRORS, COLUMNS };
static const double WASHOUT = 0.2, RESERVE = 2.6, FIRST_BUCKET = 1e-3, BUCKET_GROWTH = 1.04;
static const double SPEED_HOLDS_SECONDS = 10, SPREAD_SECONDS = 60, MOST_CROWDING = 0.95;
static const double LEAST_SLICE_SECONDS = 3, PEAK_SLICES = 200;

typedef struct { double gap, prompt, output, acceptance; } Arrival;

typedef struct {
    double fixed, each, speculative_fixed, speculative_each, speculates_up_to;
    double prefill, batch_cap, speed_noise, exposure, block_seconds, block_decode_times;
    double least_concurrency, failures, speculative_failures;
} Model;

typedef struct { double request_seconds, weights[LEVELS]; } Demand;
typedef struct {
    double sums[COLUMNS], tpot[BUCKETS], ttft[BUCKETS], tokens[LEVELS], request_seconds[LEVELS];
    Demand demand;  // A pair's is in its speculative block.
} Block;

typedef struct { double first_round, tokens, yield; } Visit;  // Of a request to a slice.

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
    double tokens, request_seconds, speculated, windows, mean_decode, rate, peak_rate, concurrency;
    Pace *paces;  // [with waiting, level], while the pod is timed.
    Sample samples[2 * LEVELS];
    int64_t waiting;
    double last_wait;  // From the head of the queue's arrival to that of the next yet to come.
    Demand demand;
    double held[LEVELS], last_left, busy, fit[5], spread[3];
    Visit visits[MOST_VISITS];
    int visit_count, visit[MOST_BATCH];
    double rounds, drafted[LEVELS], drafted_rounds, speculated_share, correction;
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

// Plays each window round by round, which is where a tail comes from.
static void time_windows(Pod *pod, Block *block, int speculating, double windows, double stall) {
    double round = round_seconds(pod, speculating, pod->batch);
    for (int samples = windows + uniform(pod); samples > 0; samples--) {
        double acceptance = pod->acceptance[(int)(uniform(pod) * pod->batch)], seconds = stall;
        int tokens = 0;
        for (; tokens < WINDOW_TOKENS; seconds += round)
            tokens += round_tokens(pod, speculating, acceptance);
        count(block->tpot, seconds / tokens, 1);
    }
}

static void add(Moments *moments, double sample) {
    moments->count++, moments->total += sample, moments->squares += sample * sample;
}

static int level_of(double open) {
    static int known[MOST_BATCH + 1];
    if (open >= 1 && open <= MOST_BATCH && known[(int)open]) return known[(int)open];
    int level = fmin(round(3 * log2(fmax(open, 1))), LEVELS - 1);
    return open >= 1 && open <= MOST_BATCH ? known[(int)open] = level : level;
}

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

// By the rules of the governor's pace.py.
static void time_pace(Pod *pod, double seconds, double tokens, double ttft) {
    while (pod->next_arrives + pod->last_wait <= pod->now)
        pod->last_wait += pod->tape[(pod->next + ++pod->waiting) % pod->length].gap;
    for (int with_waiting = 0; with_waiting < 2 && pod->batch + pod->waiting; with_waiting++)
        sample_pace(pod, with_waiting, seconds, tokens, ttft);
}

static void note_time(Pod *pod, double seconds, double tokens) {
    double n = pod->batch, *fit = pod->fit, *spread = pod->spread;
    pod->demand.request_seconds += n * seconds, pod->demand.weights[level_of(n)] += n * seconds;
    spread[0] += seconds, spread[1] += n * seconds, spread[2] += n * n * seconds;
    pod->busy += seconds * (n > 0);
    if (!tokens) return;
    fit[0] += tokens, fit[1] += tokens * n, fit[2] += tokens * n * n;
    fit[3] += n * seconds, fit[4] += n * n * seconds;
}

static void note_departure(Pod *pod) {
    double n = pod->batch, *fit = pod->fit, *spread = pod->spread;
    double since = pod->now - pod->last_left;
    double mean = fit[1] / fit[0], variance = fit[2] / fit[0] - mean * mean;
    double slope = variance > 0.1 ? fmax(fit[4] - mean * fit[3], 0) / fit[0] / variance : 0;
    double token_seconds = fmax(fit[3] / fit[0] + slope * (n - mean), 1e-9);
    double crowding = fmin(slope * n / token_seconds, MOST_CROWDING);
    double openness = fmin(2 * (spread[2] / spread[1] - spread[1] / spread[0]), 1);
    int64_t second = (pod->next + 1) % pod->length;
    int queues = pod->next_arrives + pod->tape[second].gap <= pod->now;
    for (int level = 0; level <= level_of(pod->model.batch_cap) && !queues; level++) {
        pod->demand.weights[level] += openness * crowding * pod->held[level] * pod->busy * (n > 1);
        pod->held[level] *= 1 - (1 - crowding) / n;
    }
    pod->held[level_of(n)] += 1 - 1 / n, pod->last_left = pod->now, pod->busy = 0;
    for (int i = 0; i < 3; i++) spread[i] *= exp(-since / SPREAD_SECONDS);
}

static void pass(Pod *pod, Block *block, int permitted, double seconds, double tokens) {
    pod->now += seconds, pod->tokens += tokens, pod->request_seconds += pod->batch * seconds;
    pod->speculated += permitted * tokens;
    double renewed = -expm1(-seconds / pod->mean_decode);
    pod->speculated_share += (permitted - pod->speculated_share) * renewed;
    note_time(pod, seconds, tokens);
    if (!block) return;
    int level = level_of(pod->batch);
    block->tokens[level] += tokens, block->request_seconds[level] += pod->batch * seconds;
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
    pod->visit[i] = -1;
    pod->yield[i] = 1 + a * (1 + a * (1 + a * (1 + a)));
    pod->next = pod->next + 1 == pod->length ? 0 : pod->next + 1;
    pod->next_arrives += pod->tape[pod->next].gap;
    pod->last_wait = pod->waiting > 1 ? pod->last_wait - pod->tape[pod->next].gap : 0;
    pod->waiting -= pod->waiting > 0;
}

static void note_drafts(Pod *pod, Block *block, double rounds, double tokens) {
    for (int i = 0; i < pod->batch; i++) {
        if (pod->visit[i] < 0 && pod->visit_count < MOST_VISITS)
            pod->visits[pod->visit[i] = pod->visit_count++] =
                (Visit){pod->rounds, 0, pod->yield[i]};
        if (pod->visit[i] >= 0) pod->visits[pod->visit[i]].tokens += rounds * pod->yield[i];
    }
    pod->rounds += rounds;
    if (!block) return;
    pod->drafted[level_of(pod->batch)] += tokens, pod->drafted_rounds += pod->batch * rounds;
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
    if (speculating) note_drafts(pod, block, rounds, tokens);
    if (pod->paces && permitted)
        time_pace(pod, rounds * round, tokens * (speculating ? pod->correction : 1), 0);
    pass(pod, block, permitted, rounds * round, tokens);
    if (block && pod->batch && (pod->windows += tokens / WINDOW_TOKENS) > 0)
        time_windows(pod, block, speculating, pod->windows, 0), pod->windows = 0;
    if (first < 0) {
        pod->now = until;
        return;
    }
    double failures = speculating ? pod->model.speculative_failures : pod->model.failures;
    if (block) block->sums[REQUESTS]++, block->sums[ERRORS] += failures && uniform(pod) < failures;
    note_departure(pod);
    pod->mean_decode += (pod->now - pod->began[first] - pod->mean_decode) / 50;
    int last = --pod->batch;
    pod->left[first] = pod->left[last], pod->yield[first] = pod->yield[last];
    pod->visit[first] = pod->visit[last];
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
    return fmax(pod->model.block_seconds, pod->model.block_decode_times * pod->mean_decode / 3);
}

static double slice_seconds(const Pod *pod) {
    return fmin(block_seconds(pod), fmax(block_seconds(pod) / 10, LEAST_SLICE_SECONDS));
}

static void correct_yield(Pod *pod, Block *block, double speculated_share) {
    double tokens = 0, rounds = 0, drafted = 0, all_tokens = 0, all_rounds = 0;
    for (Visit *it = pod->visits; it < pod->visits + pod->visit_count; it++) {
        double quota = fmin(it->tokens, pod->rounds - it->first_round);
        tokens += quota, rounds += quota / it->yield;
        all_tokens += it->tokens, all_rounds += it->tokens / it->yield;
    }
    for (int level = 0; level < LEVELS; level++) drafted += pod->drafted[level];
    if (!rounds || !drafted) return;
    double whole = pow(tokens / rounds / (all_tokens / all_rounds), 1 - speculated_share);
    pod->correction += (whole - pod->correction) / 4;
    double factor = pow(tokens / rounds / (drafted / pod->drafted_rounds), 1 - speculated_share);
    for (int level = 0; level < LEVELS; level++)
        block->tokens[level] += (factor - 1) * pod->drafted[level];
}

// Adds a slice to each of `arms`, the speculative one first. False if either measured nothing.
static int run_slices(Pod *pod, Block *arms, double seconds, double funds) {
    Block slices[2] = {0};
    for (int turn = 0, arm = uniform(pod) < 0.5; turn < 2; turn++, arm = !arm) {
        double start = pod->now, most_tokens = pod->tokens + funds, share = pod->speculated_share;
        pod->visit_count = pod->rounds = pod->drafted_rounds = 0;
        memset(pod->visit, -1, sizeof pod->visit), memset(pod->drafted, 0, sizeof pod->drafted);
        serve(pod, NULL, !arm, start + WASHOUT * seconds, most_tokens);
        serve(pod, &slices[arm], !arm, start + seconds, most_tokens);
        if (!slices[arm].sums[TOKENS]) return 0;
        correct_yield(pod, &slices[arm], share);
    }
    for (size_t i = 0; i < sizeof slices / sizeof(double); i++)
        ((double *)arms)[i] += ((double *)slices)[i];
    return 1;
}

static void close_pair(Pod *pod, Block *arms) {
    arms->demand = pod->demand, pod->demand = (Demand){0};
}

size_t pod_size(void) { return sizeof(Pod); }

// An empty pod, which meets the tape at `next` and serves for `seconds` before anything counts.
void start(Pod *pod, const Model *model, const Arrival *tape, int64_t length, int64_t next,
           uint64_t seed, int permitted, double seconds) {
    *pod = (Pod){*model, tape, length, next, seed | 1, .mean_decode = 2, .correction = 1};
    serve(pod, NULL, permitted, seconds, INFINITY);
    pod->now -= seconds, pod->next_arrives -= seconds, pod->slowness_until -= seconds;
    for (int i = 0; i < pod->batch; i++) pod->began[i] -= seconds;
    pod->tokens = pod->request_seconds = pod->speculated = 0;
    pod->last_left -= seconds;
    // A holdback's pair takes its demand from the time before it.
    if (!permitted) pod->demand = (Demand){0};
}

void await_load(Pod *pod, double concurrency) { pod->model.least_concurrency = concurrency; }

void pop_demand(Pod *pod, Demand *demand) { *demand = pod->demand, pod->demand = (Demand){0}; }

void time_into(Pod *pod, Pace *paces) { pod->paces = paces; }

// The ground truth: one arm all of the time.
double goodput(Pod *pod, int permitted, double seconds) {
    serve(pod, NULL, permitted, seconds, INFINITY);
    return pod->tokens / pod->request_seconds;
}

// Pairs within the token budget, with K=0 between them. Returns the time.
double canary(Pod *pod, Block *blocks, int64_t pairs) {
    memset(blocks, 0, 2 * pairs * sizeof *blocks);
    for (double run = 0; pairs;) {
        double unspent = pod->model.exposure * pod->tokens - pod->speculated;
        double then = pod->now, tokens = pod->tokens, seconds = slice_seconds(pod);
        double request_seconds = pod->request_seconds;
        int loaded = pod->concurrency >= pod->model.least_concurrency;
        if (loaded && pod->rate && unspent >= RESERVE * pod->peak_rate * seconds) {
            int wanted = fmin(block_seconds(pod) / seconds, 3);
            double before = blocks->sums[TOKENS], usual = (1 - WASHOUT) * pod->peak_rate * seconds;
            if (run_slices(pod, blocks, seconds, unspent))
                run += fmax((blocks->sums[TOKENS] - before) / usual, 1);
            if (run >= wanted) close_pair(pod, blocks), blocks += 2, pairs--, run = 0;
        } else {
            serve(pod, NULL, 0, pod->now + 0.5, INFINITY);
            if (!loaded) pod->demand = (Demand){0};
        }
        // These follow roughly the last two slices, or all that there has been.
        double weight = fmax(-expm1((then - pod->now) / (2 * seconds)), 1 - then / pod->now);
        double took = pod->now - then, load = (pod->request_seconds - request_seconds) / took;
        pod->rate += weight * ((pod->tokens - tokens) / took - pod->rate);
        pod->peak_rate = fmax(pod->rate, pod->peak_rate * exp(-took / (PEAK_SLICES * seconds)));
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

void holdback(Pod *pod, Block *arms) {
    memset(arms, 0, 2 * sizeof *arms);
    run_slices(pod, arms, slice_seconds(pod), INFINITY);
    close_pair(pod, arms);
}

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
