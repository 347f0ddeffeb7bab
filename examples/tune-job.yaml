# Tunes a suite in eight pods. Each tunes one shard, and then merges it into tuning.toml on a volume
# that they share. A pod that is started again goes on from its finished shapes.
#
# Name your own image, which has sdpa-tune, NVRTC and sh, and your own claim, which is ReadWriteMany
# and has working file locks. Then: kubectl apply -f tune-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: sdpa-tune
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  # So that one shard's failures do not end the others.
  backoffLimitPerIndex: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: tune
          image: registry.example.com/sdpa-tune
          command: [sh, -c]
          args:
            # A shape with no winner fails the pod, but only after the others are merged.
            - |
              shard=shards/$JOB_COMPLETION_INDEX
              sdpa-tune --suite default --db $shard.toml --out $shard
              status=$?
              sdpa-tune merge $shard.toml --db tuning.toml && exit $status
          env:
            # The same as `completions`, which Kubernetes does not tell a pod.
            - { name: SDPA_TUNE_SHARDS, value: "8" }
          resources:
            requests: { cpu: "16", memory: 32Gi }
            limits: { nvidia.com/gpu: "1" }
          workingDir: /tuning
          volumeMounts:
            - { name: tuning, mountPath: /tuning }
      volumes:
        - name: tuning
          persistentVolumeClaim: { claimName: sdpa-tune }
