apiVersion: v2
name: kthena-modelserving
description: The ModelServing controller of Kthena for Python
type: application
version: 0.1.0
appVersion: 0.1.0
