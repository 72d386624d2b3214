"""What only a queue's leader knows and decides. The next leader works it out again."""
