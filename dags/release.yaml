# The fleet of release_on_asset.py. Outside a DAG of your own, `assets: [URI]` here would schedule it.
project: release

models:
  classifier:
    source: "{{ var.value.classifier_path }}"    # an Airflow variable: a path, s3://... or models:/...

devices:
  worker:
    device: local
    variants: [fp32]
