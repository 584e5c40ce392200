lr: 0.1
steps: 20
