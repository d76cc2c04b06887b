# Every dimension, for a GPU. It needs a --trace. Edit the segments to those of your workload.
looks: [10, 20, 40]
requestsPerBlock: 64
warmupRequests: 500
saturationConcurrency: 128
matrix:
  - role: gain
    arrivals: [{process: open, load: 0.3}, {process: trace, load: 0.5}]
  - role: no-harm
    arrivals: [{process: open, load: 0.9}, {process: closed, concurrency: 128}]
  - arrivals: [{process: open, load: 0.6}, {process: bursty, load: 0.6}]
  - arrivals: [{process: closed, concurrency: 8}]
    lengths: [short/short, long/short, short/long, long/long]
  - arrivals: [{process: closed, concurrency: 8}]
    segments: [code, chat, reasoning, retrieval, drift]
    sampling: [{temperature: 0}, {temperature: 0.7, topP: 0.9}, {temperature: 1, presencePenalty: 0.5}]
  - arrivals: [{process: closed, concurrency: 256}]
    states: [cold, prefix-hit, preempt]
