# Tunes a suite in eight pods. Each tunes one shard, and then merges it into tuning.toml on a volume
# that they share. A pod that is started again goes on from its finished shapes.
#
# Name your own image, which has sdpa-tune and NVRTC, and your own claim, which is ReadWriteMany and
# has working file locks. Then: kubectl apply -f tune-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: sdpa-tune
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  template:
    spec:
      restartPolicy: Never
      initContainers:
        - name: tune
          image: &image registry.example.com/sdpa-tune
          command: [sdpa-tune, --suite, default]
          args: [--db, "shards/$(JOB_COMPLETION_INDEX).toml", --out, "shards/$(JOB_COMPLETION_INDEX)"]
          env:
            # The same as `completions`, which Kubernetes does not tell a pod.
            - { name: SDPA_TUNE_SHARDS, value: "8" }
          resources:
            requests: { cpu: "16", memory: 32Gi }
            limits: { nvidia.com/gpu: "1" }
          workingDir: /tuning
          volumeMounts: &mounts
            - { name: tuning, mountPath: /tuning }
      containers:
        - name: merge
          image: *image
          command: [sdpa-tune, merge, "shards/$(JOB_COMPLETION_INDEX).toml", --db, tuning.toml]
          workingDir: /tuning
          volumeMounts: *mounts
      volumes:
        - name: tuning
          persistentVolumeClaim: { claimName: sdpa-tune }
