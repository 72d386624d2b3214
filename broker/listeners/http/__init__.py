"""The management API, in RabbitMQ's routes and shapes, with the web page and metrics."""
