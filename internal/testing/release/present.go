package release

import (
	"context"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/leaselock/leaselock"
)

// Present is the Version in the checkout. Relaunch compiles a copy of this file against each release, so
// it may use only what all of them have.
func Present(cfg *rest.Config, o Options) (*Client, error) {
	c, err := leaselock.NewForConfig(cfg, leaselock.WithIdentity(o.Identity), leaselock.WithTTL(o.TTL),
		leaselock.WithMaxClockSkew(o.Skew), leaselock.WithLogger(logr.Discard()))
	if err != nil {
		return nil, err
	}
	names, err := c.NewRegistry("app")
	client := &Client{
		ErrHeld: leaselock.ErrHeld, ErrLost: leaselock.ErrLost, ErrNotHeld: leaselock.ErrNotHeld,
		Token: leaselock.Token, Depth: leaselock.Depth, Names: names,
		NewLock: func(key types.NamespacedName) (Locker, error) { return c.NewLock(key) },
		Claim: func(ctx context.Context, key types.NamespacedName, holder string, gone func(string) bool) error {
			_, err := c.Claim(ctx, key, holder, leaselock.WithTTL(o.TTL),
				leaselock.WithTakeoverIf(func(_ context.Context, held leaselock.Status) (bool, error) {
					return gone != nil && gone(held.Holder), nil
				}))
			return err
		},
		Unclaim: func(ctx context.Context, key types.NamespacedName, holder string) error {
			return c.Unclaim(ctx, key, holder)
		},
		Inspect: func(ctx context.Context, key types.NamespacedName) (Status, error) {
			s, err := c.Inspect(ctx, key)
			return Status{Holder: s.Holder, Waiters: s.Waiters, Expired: s.Expired}, err
		},
		ForceRelease: func(ctx context.Context, key types.NamespacedName) error {
			s, err := c.Inspect(ctx, key)
			if err != nil {
				return err
			}
			return c.ForceRelease(ctx, s)
		},
		Prune: func(ctx context.Context, namespace string) (int, error) { return c.Prune(ctx, namespace, nil, 0) },
	}
	addShares(client, c)
	return client, err
}

// addShares finds the methods for shares at run time, since format 1 lacks them.
func addShares(to *Client, from any) {
	type semaphores interface {
		NewSemaphore(types.NamespacedName, int, ...leaselock.Option) (*leaselock.Lock, error)
	}
	type share interface {
		Slot(context.Context) (int, bool)
	}
	if c, ok := from.(semaphores); ok {
		to.NewSemaphore = func(key types.NamespacedName, limit int) (Locker, error) {
			return c.NewSemaphore(key, limit)
		}
		to.Slot = func(ctx context.Context, l Locker) (int, bool) { return l.(share).Slot(ctx) }
	}
}
