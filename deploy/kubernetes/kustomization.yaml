# Set your image below and your bucket in offing.toml. Then run:
#
#   kubectl create namespace offing
#   kubectl -n offing create secret generic offing --from-literal=OFFING_ADMIN_TOKEN=offing_$(openssl rand -hex 16)
#   kubectl apply -k .
#   kubectl -n YOUR-BUILDS apply -f build-pods.yaml
#
# Add AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to the secret, unless the service account has a role.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: offing
resources:
  - mirror.yaml
images:
  - name: offing
    newName: registry.example.test/offing # built from the Dockerfile
    newTag: dev
# The ConfigMap's name includes a hash of its content, so a configuration change triggers a rolling update.
configMapGenerator:
  - name: offing
    files: [offing.toml]
