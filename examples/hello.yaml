# A web server behind the gateway of `kthena sandbox --real`, from the one image that it always has.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: hello
spec:
  gatewayClassName: traefik
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: workload.serving.volcano.sh/v1alpha1
kind: ModelServing
metadata:
  name: hello
spec:
  replicas: 2
  plugins:
    - name: gateway-route
      config:
        gateways: [{name: hello}]
        pathPrefix: /hello
  template:
    roles:
      - name: server
        replicas: 1
        workerReplicas: 0
        entryTemplate:
          spec:
            terminationGracePeriodSeconds: 1
            containers:
              - name: web
                image: sandbox.kthena.io/busybox:1
                command: [sh, -c, 'echo "hello from $HOSTNAME" | tee /tmp/index.html; exec httpd -f -p 8000 -h /tmp']
                readinessProbe:
                  httpGet: {path: /, port: 8000}
                  periodSeconds: 1
