"""What a node can tell about itself: figures, alarms and connections."""
