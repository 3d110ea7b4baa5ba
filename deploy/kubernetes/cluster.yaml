# A standing cluster for the Dask operator.  It needs the secrets lcmd-tls and lcmd-s3: see
# docs/deployment.md.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: lcmd
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes: &volumes
        - { name: tls, secret: { secretName: lcmd-tls } }
      containers:
        - name: scheduler
          image: &image lcmd-dask:0.1.0
          args: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
          env:
            # The operator retires workers through the API, which Dask leaves off by default.
            - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
              value: >-
                ["distributed.http.scheduler.api", "distributed.http.scheduler.prometheus",
                "distributed.http.scheduler.info", "distributed.http.scheduler.json",
                "distributed.http.health", "distributed.http.statics"]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
          resources:
            requests: { cpu: 500m, memory: 2Gi }
            limits: { cpu: "1", memory: 2Gi }
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: tls, mountPath: /etc/lcmd/tls, readOnly: true }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: lcmd
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 8
    spec:
      automountServiceAccountToken: false
      securityContext: *pod-security
      volumes: *volumes
      containers:
        - name: worker
          image: *image
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 3GiB, --no-dashboard]
          env:
            # The operator's default is tcp://.
            - { name: DASK_SCHEDULER_ADDRESS, value: "tls://lcmd-scheduler:8786" }
          envFrom:
            - secretRef: { name: lcmd-s3 }
          resources:
            requests: { cpu: "1", memory: 3584Mi }
            limits: { cpu: "1", memory: 3584Mi }
          securityContext: *container-security
          volumeMounts: *mounts
