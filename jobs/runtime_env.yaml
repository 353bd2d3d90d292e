# Ships this checkout to every node. The nodes need raydata's dependencies, which cluster.yaml
# installs. On a cluster that lacks them, list them under `pip:` here.
working_dir: .
excludes: [.git, ".venv*", .models, benchmarks, docs, tests, raydata-demo, runs, stores]
env_vars:
  PYTHONUNBUFFERED: "1"
  RAYDATA_CACHE_BYTES: "20e9"
