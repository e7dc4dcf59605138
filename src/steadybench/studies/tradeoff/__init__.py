"""`bench tradeoff`: what quantizing a model buys, and what it costs."""
