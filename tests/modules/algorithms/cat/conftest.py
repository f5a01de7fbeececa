from tests.helpers.imitation import dataset_path  # noqa: F401
