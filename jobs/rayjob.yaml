# A KubeRay RayJob: kubectl apply -f jobs/rayjob.yaml
# The image is one that you build: Python 3.11, this checkout at /raydata, and `pip install /raydata`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydata-ingest
spec:
  entrypoint: python /raydata/jobs/ingest.py /raydata/jobs/configs/video.yaml --out s3://my-bucket/stores/video
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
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
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/raydata:latest
                resources:
                  limits: {cpu: 8, memory: 32Gi}
