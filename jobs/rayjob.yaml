# A RayJob for KubeRay 1.6 or later: kubectl apply -f jobs/rayjob.yaml
# The image is one that you build: Python 3.11, this checkout at /raydata, and
# `pip install --constraint /raydata/constraints.txt /raydata`, which gives the Ray named below.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydata-ingest
spec:
  entrypoint: python /raydata/jobs/ingest.py /raydata/jobs/configs/video.yaml --out s3://my-bucket/stores/video
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay makes the token, without which Ray's head exits
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the head does no work
      template:
        spec:
          containers:
            - name: head
              image: my-registry/raydata:latest
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: decoders
        replicas: 0
        minReplicas: 0
        maxReplicas: 20
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/raydata:latest
                resources:
                  limits: {cpu: 8, memory: 32Gi}
