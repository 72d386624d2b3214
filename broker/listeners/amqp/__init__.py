"""The AMQP 0-9-1 listener. It translates frames into calls on the node, and holds no rule."""
