# An overlay of ../kubernetes for a company: S3, single sign-on, CI identities, and an Ingress that terminates TLS.
# Follow the steps in ../kubernetes/kustomization.yaml, replace the .test names here, and apply this directory instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: offing
resources:
  - ../kubernetes
  - ingress.yaml
configMapGenerator:
  - name: offing
    behavior: replace
    files: [offing.toml]
