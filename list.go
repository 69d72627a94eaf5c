package leaselock

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

const pageSize = 500

// List yields the Status of each Lease that this library created in namespace and that selector matches.
// Those have the label app.kubernetes.io/managed-by=leaselock. An empty namespace means the Client's, and a
// nil selector matches all. List reads a page at a time as the loop goes on, and an error is its last item.
//
// List never spans namespaces: [metav1.NamespaceAll] is the empty string, and so means the Client's too.
func (c *Client) List(ctx context.Context, namespace string, selector labels.Selector) iter.Seq2[Status, error] {
	return func(yield func(Status, error) bool) {
		err := c.walk(ctx, namespace, selector, func(_ txn.Lease, v txn.View) (bool, error) {
			return yield(leaseStatus(v.Key, v, c.defaults.maxHold), nil), nil
		})
		if err != nil {
			yield(Status{}, failure("list", err))
		}
	}
}

// Prune deletes those of [Client.List]'s Leases that have been free, or expired, for at least idle, and
// returns how many it deleted. It never deletes a live hold, a registered name, or a Lease that another
// implementation created or holds, even if it races an acquisition. It stops at the first error.
func (c *Client) Prune(
	ctx context.Context, namespace string, selector labels.Selector, idle time.Duration,
) (int, error) {
	if idle < 0 {
		return 0, failure("prune", invalid(fmt.Sprintf("the idle time %v is negative: use zero or more", idle)))
	}
	pruned := 0
	err := c.walk(ctx, namespace, selector, func(lease txn.Lease, v txn.View) (bool, error) {
		deleted, _, err := lease.DeleteIf(ctx, v, func(v txn.View) bool {
			return v.Idle(idle) && (selector == nil || selector.Matches(labels.Set(v.Labels)))
		})
		if deleted {
			pruned++
		}
		return err == nil, err
	})
	return pruned, failure("prune", err)
}

// walk visits our Leases until visit returns false. It leaves the Client's memory to the keys in use.
func (c *Client) walk(
	ctx context.Context, namespace string, selector labels.Selector, visit func(txn.Lease, txn.View) (bool, error),
) error {
	namespace, err := c.defaults.resolveNamespace(namespace)
	if err != nil {
		return err
	}
	ours := labels.SelectorFromValidatedSet(record.ManagedBy())
	if selector != nil {
		requirements, matchesAny := selector.Requirements()
		if !matchesAny {
			return nil // The text of labels.Nothing() would select everything.
		}
		ours = ours.Add(requirements...)
	}
	opts := metav1.ListOptions{LabelSelector: ours.String(), Limit: pageSize}
	if _, err := labels.Parse(opts.LabelSelector); err != nil {
		return fmt.Errorf("%w: correct the selector: %w", ErrInvalid, err)
	}
	for {
		page, err := txn.List(ctx, c.store, namespace, opts)
		if fresh := freshContinue(err); fresh != "" && fresh != opts.Continue {
			opts.Continue = fresh
			continue
		}
		if err != nil {
			return err
		}
		for i := range page.Items {
			r := record.Parse(&page.Items[i])
			lease, v := c.lease(r.Key, c.defaults), txn.View{Reading: record.Reading{Record: r}, Source: txn.Observed}
			if more, err := visit(lease, lease.AtPresent(v)); !more {
				return err
			}
		}
		opts.Continue = page.Continue
		if opts.Continue == "" {
			return nil
		}
	}
}

// freshContinue returns the token with which the server offers to go on after a List's own has expired, or "".
// The later pages are then from a later moment, which is harmless: each Lease is judged by itself.
func freshContinue(err error) string {
	if status := apierrors.APIStatus(nil); apierrors.IsResourceExpired(err) && errors.As(err, &status) {
		return status.Status().Continue
	}
	return ""
}
