"""The hardware as data: a CPU's features, its microkernels, and a model of its speed."""
