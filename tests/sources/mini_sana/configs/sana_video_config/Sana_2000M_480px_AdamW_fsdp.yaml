task: t2v
text_encoder:
  chi_prompt: ["Describe this well.", "Prompt: "]
