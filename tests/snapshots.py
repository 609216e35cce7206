from clickloom_featurestore.embedding.snapshot_index import list_snapshots


def snapshot_times_us(matrix_folder):
    return [snapshot.trained_until_us for snapshot in list_snapshots(matrix_folder)]
