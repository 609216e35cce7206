"""Reading from Apache Kafka."""
