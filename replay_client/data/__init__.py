"""What clients and shards both know about data. Nothing here touches the network."""
