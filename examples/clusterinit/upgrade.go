package main

import (
	"context"
	"errors"
)

// formerLock is the ConfigMap lock that the Claim replaces. Its tryLock succeeds again for the same Machine.
type formerLock interface {
	tryLock(ctx context.Context, c *cluster, machineName string) (bool, error)
	unlock(ctx context.Context, c *cluster) error
}

// bothLocks is the lock for the one release in which old and new replicas run side by side.
type bothLocks struct {
	former formerLock
	claim  initLock
}

func (b bothLocks) tryLock(ctx context.Context, c *cluster, machineName string) (bool, error) {
	if won, err := b.former.tryLock(ctx, c, machineName); !won {
		return false, err
	}
	won, err := b.claim.tryLock(ctx, c, machineName)
	if !won {
		// An old replica unlocks only the ConfigMap. If this Machine kept that while another has the Claim, each
		// would wait for the other.
		err = errors.Join(err, b.former.unlock(ctx, c))
	}
	return won, err
}

func (b bothLocks) unlock(ctx context.Context, c *cluster) error {
	return errors.Join(b.claim.unlock(ctx, c), b.former.unlock(ctx, c))
}
