"""What shards tell each other of one table."""

from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.wire import replay_pb2 as pb
from replay_server.shard.served_table import ServedTable

_MAX_HEARD_COUNT = 1 << 60  # leaves room to count on, in messages and in files


def tell(served: ServedTable, news: pb.News.Table) -> None:
    ledger = served.table.ledger
    news.epoch, news.highest_priority = served.table.epoch, served.table.selector.highest
    news.inserted.extend(ledger.inserted)
    news.sampled.extend(ledger.sampled)
    news.ratio.samples_per_insert, news.ratio.min_size = ledger.settings
    news.ratio.inserted.extend(ledger.origin.inserted)
    news.ratio.sampled.extend(ledger.origin.sampled)


def hear(served: ServedTable, news: pb.News.Table) -> None:
    spec, selector, ledger = served.spec, served.table.selector, served.table.ledger
    if news.epoch != served.table.epoch:  # or the counts from before a clear would come back
        return
    has_ratio = news.HasField("ratio")  # a shard of protocol 1 doesn't tell it
    for counts in (news, news.ratio) if has_ratio else (news,):
        if not len(counts.inserted) == len(counts.sampled) == spec.shards:
            raise InvalidInputError(f"news must have counts for {spec.shards} shards")
        limits.within("a count of steps", max(*counts.inserted, *counts.sampled), _MAX_HEARD_COUNT)
    if selector.highest < news.highest_priority <= spec.max_priority:
        selector.highest = news.highest_priority
    inserted, lead = sum(ledger.inserted), ledger.lead
    ledger.merge(news.inserted, news.sampled)
    if has_ratio:
        ledger.origin.merge(news.ratio.inserted, news.ratio.sampled)
        if (news.ratio.samples_per_insert, news.ratio.min_size) != ledger.settings:
            ledger.restart_ratio()
    served.changes.append_counters()
    served.waiting.drew()
    if sum(ledger.inserted) > inserted or ledger.lead > lead:
        served.waiting.grew()
