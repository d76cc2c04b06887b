# A first look, small enough for a CPU: the fewest blocks, short replies and a nearer tail.
looks: [10]
requestsPerBlock: 4
maxTokens: 48
saturationConcurrency: 8
margins: {tailQuantile: 0.9}
matrix:
  - role: gain
    arrivals: [{process: closed, concurrency: 1}]
  - role: exploratory
    arrivals: [{process: open, load: 0.4}, {process: open, load: 0.8}]
