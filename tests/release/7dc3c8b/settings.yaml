beta: 0.3
seed: 1
