// Command consumer is the program that .ci/consume builds in a module of its own.
package main

import (
	"context"
	"errors"
	"log"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/leaselock/leaselock"
)

func main() {
	locks, err := leaselock.NewForClientset(fake.NewClientset().CoordinationV1())
	if err != nil {
		log.Fatal(err)
	}
	pool, err := locks.NewLock(types.NamespacedName{Namespace: "default", Name: "pool"})
	if err != nil {
		log.Fatal(err)
	}
	err = leaselock.Do(context.Background(), pool, func(context.Context) error {
		if _, err := pool.TryAcquire(context.Background()); !errors.Is(err, leaselock.ErrHeld) {
			return errors.Join(errors.New("a second holder was not refused"), err)
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
}
