class Options:
    negative_prompt: str = "a dull blur"
