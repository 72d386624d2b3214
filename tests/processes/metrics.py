"""Reading a node's metrics."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(api, route="/metrics"):
    families = text_string_to_metric_families(api.request("GET", route).body.decode())
    return [sample for family in families for sample in family.samples]
