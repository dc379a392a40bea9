GPU_TAGS = ["gpu"]
GPU_VARIABLES = []
