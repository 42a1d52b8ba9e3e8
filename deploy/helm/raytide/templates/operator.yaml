# Made by `make chart` from src/raytide/operator/install.py. Edit that.
{{ if .Values.namespaced }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
---
kind: Role
apiVersion: rbac.authorization.k8s.io/v1
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - raytide-operator
  verbs:
  - get
  - update
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - services
  verbs:
  - get
  - create
  - patch
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - get
  - create
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - get
  - create
  - update
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ray.io
  resources:
  - rayclusters
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ray.io
  resources:
  - rayjobs
  verbs:
  - get
  - list
  - watch
  - patch
  - delete
- apiGroups:
  - ray.io
  resources:
  - rayclusters/status
  - rayjobs/status
  verbs:
  - patch
- apiGroups:
  - cluster.ray.io
  resources:
  - rayclusters
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - cluster.ray.io
  resources:
  - rayclusters/status
  verbs:
  - patch
---
kind: RoleBinding
apiVersion: rbac.authorization.k8s.io/v1
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: raytide-operator
subjects:
- kind: ServiceAccount
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: raytide-operator
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: raytide-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: raytide-operator
      annotations:
        prometheus.io/scrape: 'true'
        prometheus.io/port: '8080'
    spec:
      serviceAccountName: raytide-operator
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: raytide-operator
        topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
      containers:
      - name: operator
        image: {{ required "Set image" .Values.image | quote }}
        command:
        - raytide
        - operator
        - --host=$(POD_IP)
        env:
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: MALLOC_ARENA_MAX
          value: '2'
        - name: RAY_OPERATOR_POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        ports:
        - name: http
          containerPort: 8080
        startupProbe:
          httpGet:
            path: /healthz
            port: http
          timeoutSeconds: 5
          periodSeconds: 2
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          timeoutSeconds: 5
          periodSeconds: 20
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          timeoutSeconds: 5
          periodSeconds: 10
        resources: {{ toJson .Values.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
{{ else }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
---
kind: Role
apiVersion: rbac.authorization.k8s.io/v1
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - raytide-operator
  verbs:
  - get
  - update
---
kind: RoleBinding
apiVersion: rbac.authorization.k8s.io/v1
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: raytide-operator
subjects:
- kind: ServiceAccount
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
---
kind: ClusterRole
apiVersion: rbac.authorization.k8s.io/v1
metadata:
  name: raytide-operator-{{ .Release.Namespace }}
rules:
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ''
  resources:
  - services
  verbs:
  - get
  - create
  - patch
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - get
  - create
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - get
  - create
  - update
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ray.io
  resources:
  - rayclusters
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ray.io
  resources:
  - rayjobs
  verbs:
  - get
  - list
  - watch
  - patch
  - delete
- apiGroups:
  - ray.io
  resources:
  - rayclusters/status
  - rayjobs/status
  verbs:
  - patch
- apiGroups:
  - cluster.ray.io
  resources:
  - rayclusters
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - cluster.ray.io
  resources:
  - rayclusters/status
  verbs:
  - patch
---
kind: ClusterRoleBinding
apiVersion: rbac.authorization.k8s.io/v1
metadata:
  name: raytide-operator-{{ .Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: raytide-operator-{{ .Release.Namespace }}
subjects:
- kind: ServiceAccount
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: raytide-operator
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: raytide-operator
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: raytide-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: raytide-operator
      annotations:
        prometheus.io/scrape: 'true'
        prometheus.io/port: '8080'
    spec:
      serviceAccountName: raytide-operator
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: raytide-operator
        topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
      containers:
      - name: operator
        image: {{ required "Set image" .Values.image | quote }}
        command:
        - raytide
        - operator
        - --host=$(POD_IP)
        env:
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: MALLOC_ARENA_MAX
          value: '2'
        ports:
        - name: http
          containerPort: 8080
        startupProbe:
          httpGet:
            path: /healthz
            port: http
          timeoutSeconds: 5
          periodSeconds: 2
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          timeoutSeconds: 5
          periodSeconds: 20
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          timeoutSeconds: 5
          periodSeconds: 10
        resources: {{ toJson .Values.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
{{ end }}
