# A file of jobs over two pods. Afterwards, `stockade import` the bundles from the volume.
# The pods need a Linux kernel with Landlock, so no runtime class that uses gVisor.
apiVersion: batch/v1
kind: Job
metadata:
  name: agents
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A second try would pay for the shard's jobs again.
  backoffLimitPerIndex: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: shard
          # Replace it with an image of yours that has stockade and the agent's CLI, and in
          # /workspace the repository with its jobs.jsonl.
          image: registry.example.com/your-image:latest
          workingDir: /workspace
          # With `exec`, stockade gets the pod's SIGTERM. It then ends the running jobs and writes their bundles.
          command: [sh, -c]
          args:
            - exec stockade batch jobs.jsonl --shard "$JOB_COMPLETION_INDEX/2" --bundle-dir "$RESULTS"
          env:
            - {name: STOCKADE_HOME, value: /tmp/stockade}
            - {name: RESULTS, value: /results}
            - name: ANTHROPIC_API_KEY
              valueFrom:
                secretKeyRef: {name: model, key: api-key}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: results, mountPath: /results}
      volumes:
        - name: results
          persistentVolumeClaim: {claimName: agent-results}
