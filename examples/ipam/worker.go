package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/leaselock/leaselock"
)

const (
	goroutines = 3
	lockTTL    = 3 * time.Second
)

// report is one line from a worker to its parent.
type report struct {
	Worker  string `json:"worker"`
	Pod     string `json:"pod"`
	Address string `json:"address"`
	Token   int64  `json:"token"`
	Stuck   bool   `json:"stuck"` // it is inside the lock, and will never leave
}

// runWorker allocates one round of addresses for each line on its input, and ends when the input does.
// The victim gets stuck inside the lock after its first round.
func runWorker(ctx context.Context, f flags) error {
	a, err := newAllocator(f)
	if err != nil {
		return err
	}
	input := bufio.NewScanner(os.Stdin)
	for round := 0; input.Scan(); round++ {
		var group errgroup.Group
		for g := range goroutines {
			group.Go(func() error {
				pod := fmt.Sprintf("%s-pod-%d", f.worker, round*goroutines+g)
				address, token, err := a.allocate(ctx, pod)
				if err != nil {
					return err
				}
				return json.NewEncoder(os.Stdout).Encode(report{
					Worker: f.worker, Pod: pod, Address: address.String(), Token: token,
				})
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		if f.worker == victim {
			return leaselock.Do(ctx, a.lock, func(ctx context.Context) error {
				token, _ := leaselock.Token(ctx)
				err := json.NewEncoder(os.Stdout).Encode(report{Worker: f.worker, Token: token, Stuck: true})
				input.Scan()
				return err
			})
		}
	}
	return input.Err()
}

func newAllocator(f flags) (allocator, error) {
	cfg, err := loadConfig(f.kubeconfig)
	if err != nil {
		return allocator{}, err
	}
	clientset, err := kubernetes.NewForConfig(cfg)
	if err != nil {
		return allocator{}, err
	}
	a := allocator{lock: noLock{}, records: clientset.CoreV1().ConfigMaps(f.namespace)}
	if f.noLock {
		return a, nil
	}
	locks, err := leaselock.NewForConfig(cfg, leaselock.WithIdentity(f.worker))
	if err != nil {
		return allocator{}, err
	}
	a.lock, err = locks.NewLock(types.NamespacedName{Namespace: f.namespace, Name: "ipam"}, leaselock.WithTTL(lockTTL))
	return a, err
}
