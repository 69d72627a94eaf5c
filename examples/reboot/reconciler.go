package main

import (
	"context"
	"errors"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

const namespace = "default"

const (
	// stateKey is an annotation on a Node. Someone sets it to wanted. The controller cordons the node and sets
	// rebooting. The node's agent reboots, and sets rebooted. The controller then removes it.
	stateKey                    = "reboot.example.com/state"
	wanted, rebooting, rebooted = "wanted", "rebooting", "rebooted"

	// condition says on the Node how its reboot stands.
	condition corev1.NodeConditionType = "Rebooting"
)

// A slot is a lock that a node needs for its reboot.
type slot struct {
	key   types.NamespacedName
	limit int
}

// slotsOf returns them in the order in which every node takes them, so that no two wait for each other.
func slotsOf(node *corev1.Node) []slot {
	zone := leaselock.SafeName("reboots", node.Labels[corev1.LabelTopologyZone])
	return []slot{
		{types.NamespacedName{Namespace: namespace, Name: zone}, 1},
		{types.NamespacedName{Namespace: namespace, Name: "reboots"}, 3},
	}
}

type reconciler struct {
	client.Client
	live  client.Reader
	locks *leaselock.Client
}

type claimFunc func(context.Context, types.NamespacedName, string, ...leaselock.Option) (leaselock.Status, error)

// claimSlots calls Claim or Extend for each of the node's slots. Those last until they are unclaimed or the node
// is deleted, whatever becomes of this process.
func (r reconciler) claimSlots(
	ctx context.Context, claim claimFunc, node *corev1.Node, opts ...leaselock.Option,
) (status leaselock.Status, err error) {
	opts = append(opts, leaselock.WithoutExpiry(), leaselock.WithHolderObject(node, r.Scheme(), r.live))
	for _, s := range slotsOf(node) {
		status, err = claim(ctx, s.key, node.Name, append(opts, leaselock.WithLimit(s.limit))...)
		if err != nil {
			break
		}
	}
	return status, err
}

func (r reconciler) unclaimSlots(ctx context.Context, node *corev1.Node) (err error) {
	for _, s := range slotsOf(node) {
		err = errors.Join(err, r.locks.Unclaim(ctx, s.key, node.Name))
	}
	return err
}

// +kubebuilder:rbac:groups=coordination.k8s.io,resources=leases,verbs=get;create;patch;watch,namespace=default
// +kubebuilder:rbac:groups="",resources=nodes,verbs=get;list;watch;update
// +kubebuilder:rbac:groups="",resources=nodes/status,verbs=patch

func (r reconciler) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	// A cached Node may be out of date, and would then have its slots freed in the middle of its reboot.
	node := &corev1.Node{}
	if err := r.live.Get(ctx, req.NamespacedName, node); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err) // Whoever waits for its slots takes them over.
	}
	switch node.Annotations[stateKey] {
	case wanted:
		return reconcile.Result{}, r.begin(ctx, node)
	case rebooting, rebooted:
		return reconcile.Result{}, r.carryOn(ctx, node)
	}
	return reconcile.Result{}, r.unclaimSlots(ctx, node)
}

func (r reconciler) begin(ctx context.Context, node *corev1.Node) error {
	before := map[string]string{"cordoned": strconv.FormatBool(node.Spec.Unschedulable)}
	_, err := r.claimSlots(ctx, r.locks.Claim, node, leaselock.WithData(before))
	if busy := (*leaselock.HeldError)(nil); errors.As(err, &busy) {
		// The Waitlist turns err into a quiet requeue, and brings the node back on its turn.
		return errors.Join(err, r.report(ctx, node, corev1.ConditionFalse, "waiting for "+busy.Holder))
	}
	if err != nil {
		return err
	}
	node.Spec.Unschedulable = true
	node.Annotations[stateKey] = rebooting
	return r.Update(ctx, node)
}

func (r reconciler) carryOn(ctx context.Context, node *corev1.Node) error {
	status, err := r.claimSlots(ctx, r.locks.Extend, node)
	switch {
	case errors.Is(err, leaselock.ErrNotHeld):
		return r.report(ctx, node, corev1.ConditionUnknown,
			"a slot was released by force: check the node, and remove its annotation "+stateKey)
	case err != nil:
		return err
	case node.Annotations[stateKey] == rebooting:
		return r.report(ctx, node, corev1.ConditionTrue, "it has its slots")
	}
	node.Spec.Unschedulable = status.Data["cordoned"] == "true"
	delete(node.Annotations, stateKey)
	if err := r.Update(ctx, node); err != nil {
		return err
	}
	return errors.Join(r.unclaimSlots(ctx, node), r.report(ctx, node, corev1.ConditionFalse, "done"))
}

// report sets the node's condition.
func (r reconciler) report(
	ctx context.Context, node *corev1.Node, status corev1.ConditionStatus, message string,
) error {
	patch := client.StrategicMergeFrom(node.DeepCopy())
	others := slices.DeleteFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == condition
	})
	node.Status.Conditions = slices.Concat(others, []corev1.NodeCondition{
		{Type: condition, Status: status, Message: message},
	})
	return r.Status().Patch(ctx, node, patch)
}
