package main

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

const (
	leaseNamespace = "medik8s-leases"
	holder         = "example-remediation"
	unhealthyLabel = "example.com/unhealthy"
	timeout        = 10 * time.Minute
)

func leaseKey(node string) types.NamespacedName {
	return types.NamespacedName{Namespace: leaseNamespace, Name: "node-" + node}
}

// remediator cordons an unhealthy Node, and keeps other operators off it meanwhile. It has no state of its
// own: the Claim is on the server.
type remediator struct {
	client.Client
	leases *leaselock.Client
}

func (r remediator) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	var node corev1.Node
	if err := r.Get(ctx, req.NamespacedName, &node); client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	if _, unhealthy := node.Labels[unhealthyLabel]; !unhealthy { // or deleted
		return reconcile.Result{}, r.finish(ctx, req.Name)
	}

	status, err := r.leases.Claim(ctx, leaseKey(node.Name), holder,
		leaselock.WithTTL(timeout+time.Minute),
		leaselock.WithMaxHold(3*timeout),
		leaselock.WithOwner(&node, r.Scheme()))
	var held *leaselock.HeldError
	switch {
	case errors.As(err, &held):
		return reconcile.Result{RequeueAfter: held.RetryAfter}, nil
	case errors.Is(err, leaselock.ErrOverdue):
		return reconcile.Result{}, reconcile.TerminalError(errors.Join(err, r.finish(ctx, node.Name)))
	case err != nil:
		return reconcile.Result{}, err
	}

	cordoned := node.DeepCopy()
	cordoned.Spec.Unschedulable = true
	if err := r.Patch(ctx, cordoned, client.MergeFrom(&node)); err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: status.RenewAfter}, nil
}

func (r remediator) finish(ctx context.Context, node string) error {
	err := r.leases.Unclaim(ctx, leaseKey(node), holder, leaselock.WithDeleteOnRelease())
	if errors.Is(err, leaselock.ErrHeld) {
		return nil // Another operator has the Node.
	}
	return err
}
