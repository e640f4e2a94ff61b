# Every code block of README.md and docs/ at commit 59fd479, but for diagrams and what commands print.
# Blocks marked `inline` complete the commands and calls that stand in that page's sentences. Never change one.
- page: README.md
  sh: |
    make demo    # two nights through real Airflow, with no account or device; ends with a table and a report
    make test    # the tests. Installs PyTorch, and with apt-get the SSH servers and tools that are missing
- page: README.md
  yaml: |
    schedule: "0 2 * * *"
    models:
      resnet50: {source: resnet50.onnx, calibration: calibration.npz}
    devices:
      pi5: {device: pi5}                       # an Airflow ssh connection
      orin: {device: orin, runtime: tensorrt}
- page: README.md
  python: |
    from airflow_edge_provider.fleet import fleet_dag

    dag = fleet_dag("fleet.yaml")
- page: docs/accuracy.md
  sh: |
    edgebench invoke new.onnx --reference detector.onnx --inputs val --labels val.json --preprocess yolo
- page: docs/ai-hub.md
  ini: |
    [api]
    api_token = YOUR_TOKEN
    api_url = https://workbench.aihub.qualcomm.com
    web_url = https://workbench.aihub.qualcomm.com
- page: docs/ai-hub.md
  sh: |
    edgebench list-devices --ai-hub
    edgebench compile tflite net.onnx --ai-hub "Samsung Galaxy S24 (Family)" --precision int8 --calibration images.npz
    edgebench profile latest --ai-hub "Samsung Galaxy S24 (Family)"
- page: docs/ai-hub.md
  yaml: |
    defaults: {ai_hub_conn_id: ai_hub, build_on: ai_hub}
    models:
      net: {source: net.onnx, calibration: images.npz}
    devices:
      s24: {ai_hub: Samsung Galaxy S24 (Family), variants: [fp16, int8]}
      rb3: {device: rb3, runtime: litert, ai_hub: Dragonwing RB3 Gen 2 Vision Kit}    # only built there
- page: docs/boards.md
  sh: |
    ssh rock python3 -m pip install onnxruntime onnx ai-edge-litert
    edgebench doctor ssh://rock
- page: docs/boards.md
  sh: |
    edgebench doctor adb://
    edgebench profile model.tflite --device adb://R5CT20ABCDE --target gpu
- page: docs/boards.md
  yaml: |
    devices:
      desk: {device: "adb://R5CT20ABCDE", cores: big}
      lab: {device: lab_phone, runtime: litert}
- page: docs/cli.md
  inline: true
  sh: |
    edgebench quantize --help
    edgebench init
    edgebench export model.onnx --name first --tag KEY=VALUE --commit 3f2a91c07b --check --store store --project vision --json
- page: docs/data.md
  sh: |
    edgebench quantize minilm.onnx --calibration reviews.csv --preprocess sentence-transformers/all-MiniLM-L6-v2
- page: docs/data.md
  python: |
    numpy.savez("validation.npz", pixel_values=images, labels=classes)  # labels are optional
- page: docs/data.md
  inline: true
  sh: |
    edgebench profile minilm.onnx --shapes input_ids=1x128
    edgebench invoke speech.onnx --batch-axes state=1,audio=none
- page: docs/deployment.md
  ini: |
    [edgebench]
    store = s3://my-bucket/edgebench
    store_conn_id = aws_default
- page: docs/device-farm.md
  sh: |
    aws devicefarm create-project --name edgebench --region us-west-2 --query project.arn
- page: docs/device-farm.md
  sh: |
    edgebench list-devices --phones
    edgebench compile tflite mobilenet_v2.onnx
    edgebench profile latest --phone "Samsung Galaxy S24" --project-arn arn:aws:devicefarm:... --target gpu
- page: docs/device-farm.md
  yaml: |
    max_device_minutes: 30
    devices:
      s24:
        phone: Samsung Galaxy S24
        project_arn: arn:aws:devicefarm:us-west-2:123456789012:project:PROJECT_ID
        aws_conn_id: aws_lab
        variants: {gpu: {target: gpu}, int8: {}}
- page: docs/device-farm.md
  json: |
    {
      "Version": "2012-10-17",
      "Statement": [
        {
          "Effect": "Allow",
          "Action": ["devicefarm:ListDevices", "devicefarm:ListJobs", "devicefarm:ListArtifacts"],
          "Resource": "*"
        },
        {
          "Effect": "Allow",
          "Action": [
            "devicefarm:CreateUpload",
            "devicefarm:GetUpload",
            "devicefarm:ListUploads",
            "devicefarm:DeleteUpload",
            "devicefarm:ScheduleRun",
            "devicefarm:GetRun",
            "devicefarm:ListRuns",
            "devicefarm:StopRun"
          ],
          "Resource": [
            "arn:aws:devicefarm:us-west-2:ACCOUNT:project:PROJECT_ID",
            "arn:aws:devicefarm:us-west-2:ACCOUNT:upload:PROJECT_ID/*",
            "arn:aws:devicefarm:us-west-2:ACCOUNT:run:PROJECT_ID/*",
            "arn:aws:devicefarm:us-west-2:ACCOUNT:devicepool:PROJECT_ID/*"
          ]
        }
      ]
    }
- page: docs/device-farm.md
  inline: true
  python: |
    hook = DeviceFarmHook("aws_default")
    hook.list_phones, hook.get_conn
- page: docs/devices.md
  sh: |
    airflow connections add pi5 --conn-type ssh --conn-host pi5.lan --conn-login pi \
        --conn-extra '{"key_file": "~/.ssh/id_ed25519", "python": "~/venv/bin/python"}'
- page: docs/devices.md
  sh: |
    edgebench profile model.onnx --device 'ssh://pi@10.0.0.7:2222?key_file=~/.ssh/lab&python=python3.11'
- page: docs/devices.md
  inline: true
  python: |
    hook = SSHDeviceHook("pi5")
    assert hook.describe() and hook.test_connection()[0]
- page: docs/export.md
  sh: |
    edgebench export facebook/detr-resnet-50 --inputs photos --preprocess facebook/detr-resnet-50
- page: docs/export.md
  python: |
    def build():
        model = MyNet()
        model.load_state_dict(torch.load("weights.pt", weights_only=True))
        return model, (torch.zeros(1, 3, 224, 224),)
- page: docs/export.md
  inline: true
  sh: |
    edgebench inspect model.onnx
    edgebench inspect model.onnx --netron
- page: docs/fleet.md
  yaml: |
    project: vision
    schedule: "0 2 * * *"
    defaults: {threshold: 0.03}
    models:
      resnet50:
        source: models/resnet50.onnx
        calibration: photos/train
        validation: photos/val
        preprocess: imagenet
        budget: {latency_ms: 40}
    devices:
      pi5: {device: pi5, optional: true}
      orin:
        device: orin
        runtime: tensorrt
        variants: {fp16: {}, int8: {}, dla: {precision: int8, dla_core: 0}}
- page: docs/fleet.md
  sh: |
    edgebench promote ARTIFACT_ID                    # in every cell that measured it
    edgebench promote ARTIFACT_ID --device pi5 --variant int8
    edgebench promote ARTIFACT_ID --undo             # back to the baseline before
    edgebench promote --history
- page: docs/fleet.md
  inline: true
  sh: |
    edgebench promote ARTIFACT_ID --project vision --force
- page: docs/getting-started.md
  sh: |
    python3 -m venv ~/edgebench && . ~/edgebench/bin/activate
    pip install --constraint constraints.txt ".[demo,torch]"
- page: docs/getting-started.md
  sh: |
    export PYTHONPATH=dags
    python -m example_models
    edgebench export example_models:build_digits
    edgebench profile latest
    edgebench quantize latest --calibration digits/train --validation digits/val --preprocess '{"scale": "1/255"}'
    edgebench profile latest
    edgebench log
- page: docs/getting-started.md
  sh: |
    ssh pi@pi5.local 'python3 -m venv ~/venv && ~/venv/bin/pip install onnxruntime'
    edgebench doctor 'ssh://pi@pi5.local?python=~/venv/bin/python'
- page: docs/getting-started.md
  yaml: |
    project: vision
    schedule: "0 2 * * *"
    models:
      classifier:
        source: model.onnx
        calibration: photos/train
        preprocess: imagenet
    devices:
      worker: {device: local}
      pi5: {device: "ssh://pi@pi5.local?python=~/venv/bin/python"}
- page: docs/getting-started.md
  sh: |
    edgebench run fleet.yaml
- page: docs/getting-started.md
  python: |
    from airflow_edge_provider.fleet import fleet_dag

    dag = fleet_dag("fleet.yaml")
- page: docs/getting-started.md
  inline: true
  sh: |
    edgebench demo
- page: docs/integrations.md
  yaml: |
    assets: [s3://models/resnet50.onnx]
- page: docs/integrations.md
  sh: |
    edgebench compare models:/classifier@champion models:/classifier@challenger
- page: docs/integrations.md
  python: |
    fleet = FleetTaskGroup("fleet.yaml")
    text = "{{ ti.xcom_pull(task_ids='fleet.report', key='message') }}"
    fleet.gate.on_failure_callback = [SomeNotifier(text=text)]  # on_success_callback, for good nights
- page: docs/integrations.md
  python: |
    import pandas
    from airflow_edge_provider.history import History

    history = History(project="vision")
    cells = pandas.DataFrame(history.cells(model="resnet50"))
    cells.pivot(index="run_at", columns=["device", "variant"], values="median_ms").plot()
- page: docs/integrations.md
  inline: true
  sh: |
    edgebench report NIGHT_ID --mlflow-experiment NAME
- page: docs/integrations.md
  inline: true
  python: |
    history = History(store=None, project=None)
    assert history.cells(model="net", device="board", variant="int8", nights=90)
    assert history.records(kind="comparison", model="second", device="local", name="retrained", tags={"stage": "trial"}, limit=100)
    assert history.get(PROFILE_ID) and history.samples(PROFILE_ID) and history.layers(PROFILE_ID)
- page: docs/language-models.md
  sh: |
    edgebench compile genai HuggingFaceTB/SmolLM2-135M-Instruct --validation text.txt
    edgebench profile latest --device ssh://board
- page: docs/language-models.md
  yaml: |
    models:
      smol:
        source: HuggingFaceTB/SmolLM2-135M-Instruct
        validation: text.txt
        budget: {time_to_first_token_ms: 2000, decode_tokens_per_s: 5}
    devices:
      pi5: {device: pi5, runtime: genai}
- page: docs/language-models.md
  inline: true
  sh: |
    edgebench invoke int4/ --reference fp32/ --inputs text.txt
- page: docs/litert.md
  sh: |
    edgebench compile tflite net.onnx --precision fp32 --validation photos/val --preprocess imagenet
    edgebench profile latest --device ssh://pi5
- page: docs/litert.md
  yaml: |
    devices:
      pi5: {device: pi5, runtime: litert, variants: [fp16, int8]}
- page: docs/litert.md
  sh: |
    python3.12 -m venv /opt/onnx2tf
    /opt/onnx2tf/bin/pip install onnx2tf==2.6.9 ai-edge-quantizer==0.5.1
- page: docs/litert.md
  inline: true
  sh: |
    edgebench profile model.tflite --target external --target-options library=libedgetpu.so.1
- page: docs/onnxruntime.md
  sh: |
    edgebench profile net.onnx --device ssh://board
    edgebench compare net.onnx slow.onnx --device ssh://board
- page: docs/onnxruntime.md
  sh: |
    pip install onnxruntime-ep-openvino
    edgebench profile model.onnx --target openvino
- page: docs/onnxruntime.md
  sh: |
    edgebench invoke net.onnx --device ssh://pi5 --inputs x.npz --reference net.onnx \
        --custom-ops arm64/libmy_ops.so --custom-ops x86_64/libmy_ops.so
- page: docs/onnxruntime.md
  inline: true
  sh: |
    edgebench profile model.onnx --target openvino --target-options device_type=GPU.1
    edgebench profile model.onnx --target qnn --target-options backend_type=gpu
- page: docs/operators.md
  python: |
    export = ExportOnnxOperator(task_id="export", model="models/resnet50.onnx")
    profile = ProfileOperator.partial(task_id="profile", model=export.output).expand(device=["pi4", "pi5"])
    profile >> FleetReportOperator(task_id="report") >> RegressionGateOperator(task_id="gate")
- page: docs/quantization.md
  sh: |
    edgebench quantize resnet50.onnx --calibration photos/train --validation photos/val --preprocess imagenet
- page: docs/questions.md
  yaml: |
    on: pull_request
    jobs:
      check:
        runs-on: self-hosted  # it has edgebench, and reaches the devices and the store
        env:
          AIRFLOW__EDGEBENCH__STORE: s3://lab/edgebench
          AIRFLOW_CONN_PI5: ${{ secrets.PI5_CONNECTION }}
        steps:
          - uses: actions/checkout@v4
          - run: edgebench run fleet.yaml --check --models net --devices pi5 -o check.md -o check.xml
          - run: cat check.md >> "$GITHUB_STEP_SUMMARY"
            if: always()
- page: docs/questions.md
  sh: |
    edgebench bisect epoch?.onnx
- page: docs/questions.md
  sh: |
    edgebench compare net.onnx net.onnx --baseline-options python=old/bin/python --threshold 0.05
    edgebench compare net.onnx net.tflite
- page: docs/questions.md
  sh: |
    edgebench sweep net.onnx --vary threads=1,2 --vary shapes=pixel_values=1x3x224x224,pixel_values=4x3x224x224
- page: docs/questions.md
  sh: |
    edgebench profile net.onnx --duration-s 12 --rate-hz 30
- page: docs/questions.md
  sh: |
    edgebench profile net.onnx --min-runs 1000
- page: docs/questions.md
  sh: |
    edgebench get --best net/pi5 -o release
- page: docs/questions.md
  inline: true
  sh: |
    edgebench log --checks
    edgebench compare model.onnx model.onnx --fail-on slower --fail-on inconclusive --fail-on answers_changed
    edgebench bisect --cell net/pi5/fp32 --find less_accurate --validation validation.npz
    edgebench get --baseline net/pi5/int8 -o pinned
- page: docs/questions.md
  inline: true
  python: |
    dag = fleet_dag("fleet.yaml", check=True, models=["resnet50"], devices=["pi5"])
- page: docs/store.md
  sh: |
    edgebench gc --project vision --older-than-days 90 --dry-run
- page: docs/tensorrt.md
  sh: |
    sudo apt update && sudo apt install nvidia-jetpack
    sudo jetson_clocks
- page: docs/tensorrt.md
  sh: |
    ssh-copy-id me@orin.local
    edgebench compile tensorrt resnet50.onnx --device ssh://me@orin.local --validation validation.npz
    edgebench profile latest --device ssh://me@orin.local
- page: docs/troubleshooting.md
  inline: true
  sh: |
    edgebench show
- page: docs/ui.md
  sh: |
    curl -H "Authorization: Bearer $TOKEN" "$AIRFLOW_URL/edgebench/?project=vision&format=json"
- page: docs/ui.md
  sh: |
    edgebench report -o night.html    # or .md, .csv, .json, .xml; default: the latest night, as Markdown
