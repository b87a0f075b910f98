"""How a shard serves its tables, whatever brings it the requests. It knows no protobuf or gRPC."""
