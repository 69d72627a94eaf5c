// Command fencing shows a resource outside Kubernetes refuse a holder that was paused past its TTL. The parts to
// copy are inventory.go and takeOne.
package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

func main() { demo.Main(story) }

// takeOne takes an item from the stock, and calls pause between its read and its write.
func takeOne(ctx context.Context, lock *leaselock.Lock, inv *inventory, pause func()) error {
	return leaselock.Do(ctx, lock, func(ctx context.Context) error {
		token, _ := lock.Token(ctx)
		stock, err := inv.read(token)
		if err != nil {
			return err
		}
		pause()
		return inv.write(token, stock-1)
	})
}

func story(ctx context.Context, s demo.Stage) error {
	newLock := func(opts ...leaselock.Option) (*leaselock.Lock, error) {
		locks, err := leaselock.NewForConfig(s.Config(), leaselock.WithLogger(logr.Discard()))
		if err != nil {
			return nil, err
		}
		return locks.NewLock(types.NamespacedName{Namespace: "default", Name: "stock"}, opts...)
	}
	// A paused process renews nothing.
	paused, pausedErr := newLock(leaselock.WithTTL(3*time.Second), leaselock.WithoutKeepAlive())
	other, otherErr := newLock()
	if err := errors.Join(pausedErr, otherErr); err != nil {
		return err
	}

	inv := &inventory{stock: 10}
	err := takeOne(ctx, paused, inv, func() {
		for range 2 {
			s.Say("another process takes one:", demo.Outcome(takeOne(ctx, other, inv, func() {})))
		}
	})
	s.Say(fmt.Sprintf("the paused process wakes: fenced %v, lock lost %v",
		errors.Is(err, errFenced), errors.Is(err, leaselock.ErrLost)))
	s.Say(fmt.Sprint(inv.stock, " are left"))
	return nil
}
