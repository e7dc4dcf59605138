"""What every layer stands on: errors, the result, the metrics, statistics, files and the store."""
