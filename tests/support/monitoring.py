"""What the tests of monitoring share."""

import http.client

from prometheus_client.parser import text_string_to_metric_families

# Rich markup, an emoji code, a terminal's escape, a new line, quotes, a backslash and a path.
ODD_NAME = '[/b]:cat:\x1b[2J\n"\\../x'
ODD_NAME_SHOWN = r'[/b]:cat:\x1b[2J\n"\../x'


def fetch(port, path="/metrics", host="127.0.0.1"):
    connection = http.client.HTTPConnection(host, port, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def scrape(port, table, **labels):
    """A table's samples that have these labels, by name without the prefix."""
    wanted = ({"table": table} | labels).items()
    return {
        sample.name.removeprefix("replay_"): sample.value
        for family in text_string_to_metric_families(fetch(port))
        for sample in family.samples
        if wanted <= sample.labels.items()
    }
