# Each entry becomes a Deployment, a Service, and an HTTPRoute for the path /NAME.
images:
  api: api:v1
  cart: cart:v1
replicas: 4
