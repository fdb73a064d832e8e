name: fp8
scaling: current
