"""An unchanged program: watching it, tuning its models, and running it with their recipes."""
