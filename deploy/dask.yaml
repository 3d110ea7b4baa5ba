# Dask's settings for the scheduler, the workers and the job alike.  Copy to /etc/dask/.
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: /etc/lcmd/tls/ca.crt
      scheduler: &identity
        cert: /etc/lcmd/tls/tls.crt
        key: /etc/lcmd/tls/tls.key
      worker: *identity
      client: *identity
  worker:
    # Results go to the store, so there is nothing to spill.
    memory:
      target: false
      spill: false
      pause: false
  nanny:
    # Dask's default hands freed memory back at once, and every block then faults it in again.
    pre-spawn-environ:
      MALLOC_TRIM_THRESHOLD_: 67108864
      MALLOC_MMAP_THRESHOLD_: 8388608
      # Lets a worker begin a task while the last one's writes are on their way to a bucket.
      MALLOC_ARENA_MAX: 1
