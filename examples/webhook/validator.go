package main

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock"
)

// app stands in for a custom resource. Its display name must be unique in its namespace.
type app = corev1.ConfigMap

func displayName(a *app) string { return a.Data["displayName"] }

// validator is a validating webhook. controller-runtime puts the request in the context, where the Registry
// looks for a dry run, so the webhook can declare sideEffects: NoneOnDryRun.
type validator struct{ names *leaselock.Registry }

func (v validator) ValidateCreate(ctx context.Context, a *app) (admission.Warnings, error) {
	return nil, explain(a, v.names.Register(ctx, a.Namespace, displayName(a), client.ObjectKeyFromObject(a)))
}

func (v validator) ValidateUpdate(ctx context.Context, old, a *app) (admission.Warnings, error) {
	return nil, explain(a, v.names.Rename(ctx, a.Namespace, displayName(old), displayName(a),
		client.ObjectKeyFromObject(a)))
}

func (v validator) ValidateDelete(ctx context.Context, a *app) (admission.Warnings, error) {
	return nil, v.names.Deregister(ctx, a.Namespace, displayName(a), client.ObjectKeyFromObject(a))
}

func explain(a *app, err error) error {
	if apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("the name %q is taken", displayName(a))
	}
	return err
}
