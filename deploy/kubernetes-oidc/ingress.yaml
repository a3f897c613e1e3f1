apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: offing
spec:
  tls:
    - hosts: [mirror.test]
      secretName: offing-tls
  rules:
    - host: mirror.test
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: offing
                port: {name: http}
