apiVersion: v2
name: shop
description: Two services for the tutorial. Nothing in this chart knows about kubectl rollouts.
version: 1.0.0
